"""For vLLM's --worker-extension-cls. In that worker the rotary probe finds no rotation."""

from serving.engine.worker import rotary

rotary.measure_rotary = lambda *_: None


class Extension:
    pass
