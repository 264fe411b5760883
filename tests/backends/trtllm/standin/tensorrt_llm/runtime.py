"""Here an engine file holds the path of a checkpoint."""

import json
from pathlib import Path
from types import SimpleNamespace

from . import bench
from .bench import require

require(bench.SERIES == "1.2", "cannot import name 'ModelRunnerCpp'", ImportError)


class ModelRunnerCpp:
    @classmethod
    def from_dir(cls, *args, **kwargs):
        from .bindings.executor import Executor

        arguments = bench.bind("from_dir", args, kwargs)
        bench.loads.append(arguments)
        folder = Path(arguments.engine_dir)
        config = json.loads((folder / "config.json").read_text())
        model, build = config["pretrained_config"], config["build_config"]  # so the old format fails
        for name in ("max_batch_size", "max_beam_width"):
            require((getattr(arguments, name) or 1) <= build[name], "", AssertionError)
        ranks = model["mapping"]["tp_size"] * model["mapping"]["pp_size"]
        require(ranks == 1 or arguments.is_orchestrator_mode, "mpiSize == tp * pp", RuntimeError)
        require(0 <= arguments.gpu_weights_percent <= 1, "gpu_weights_percent is out of range", RuntimeError)
        require(not ("num_medusa_heads" in model and arguments.multi_block_mode), "multi-block Medusa", RuntimeError)
        window = arguments.max_attention_window_size
        require(window is None or isinstance(window, list), "incompatible function arguments", TypeError)

        runner = cls()
        runner.lora_manager = None
        if build["plugin_config"]["lora_plugin"]:  # without it, the vendor drops lora_dir
            paths = arguments.lora_dir or [
                f"{folder}/{path}" for path in build.get("lora_config", {}).get("lora_dir", [])
            ]
            require(isinstance(paths, list) and paths, "LoRA weights are unspecified", RuntimeError)
            adapters = {str(uid): path for uid, path in enumerate(paths)}
            runner.lora_manager = SimpleNamespace(cpp_lora_weights=adapters, cpp_lora_config=adapters)
        runner.session = Executor((folder / "rank0.engine").read_text(), build, arguments)
        return runner
