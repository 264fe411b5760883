import peft
import torch
from transformers import AutoModelForCausalLM


def save_adapter(folder, base, seed, **config):
    """A random PEFT adapter. Returns peft's own model with it applied."""
    torch.manual_seed(seed)
    settings = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False, **config}
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), settings)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
