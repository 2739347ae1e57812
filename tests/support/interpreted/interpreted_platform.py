from serving.engine.cpu.platform import TorchCpuPlatform


class Platform(TorchCpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """As on a GPU, the scheduler runs a step ahead of the tokens."""
        ahead = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = ahead
