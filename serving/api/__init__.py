"""HTTP: who may call, what is read of a request, and what is added to a response.

It runs in the replica, as middleware and routes around vLLM's OpenAI app.
"""
