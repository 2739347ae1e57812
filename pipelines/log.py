"""The logger for all actors. It is Serve's own, since an actor's log shows no other."""

import logging

# Serve's routers write these for every call to a lost actor. Headwatch logs the loss once instead.
REPEATED = ("will not be considered for future requests", " queue length f")

logger = logging.getLogger("ray.serve")
logger.addFilter(lambda record: not any(text in str(record.msg) for text in REPEATED))
