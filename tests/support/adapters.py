import re

import peft
import torch

from .checkpoints import load_oracle

# Routers, a matrix that attention folds, and one that peft will not adapt in Mamba.
_REFUSED = re.compile(r"\.(gate|router|router\.proj|kv_b_proj|mixer\.out_proj)$")


def dense_projections(model):
    """Full names for `target_modules`, since "all-linear" would adapt routers and experts too."""
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in names if ".layers." in name and not _REFUSED.search(name)]


def save_adapter(folder, base, seed, **config):
    """A random PEFT adapter. Returns peft's own model with it applied."""
    torch.manual_seed(seed)
    settings = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False, **config}
    )
    model = peft.get_peft_model(load_oracle(base), settings)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
