# LiteLLM's proxy, which has Headwatch read each request before a hosted model gets it.
model_list:
  - model_name: gpt
    litellm_params: {model: openai/gpt-4.1-mini, api_key: os.environ/OPENAI_API_KEY}
  - model_name: claude
    litellm_params: {model: anthropic/claude-haiku-4-5, api_key: os.environ/ANTHROPIC_API_KEY}

guardrails:
  - guardrail_name: headwatch
    litellm_params:
      guardrail: generic_guardrail_api
      api_base: os.environ/GUARDRAIL_URL
      api_key: os.environ/GUARDRAIL_KEY
      mode: pre_call  # in any other, the model has the text before it is cut
      default_on: true  # or else only for requests that ask for it
      forward_messages_as_sent: true  # or else a cut can cost other messages some of their fields

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
