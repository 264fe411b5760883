import torch


@torch.no_grad()
def rounded_oracle(model, quantization, group_size=32):
    """Rounds the projections of transformers' model in place, as `--quantization` is documented to."""
    for name, weight in model.named_parameters():
        if "_proj" not in name or name.endswith("bias"):
            continue
        if quantization == "int8":
            scales = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / scales).round() * scales)
        else:
            groups = weight.unflatten(-1, (-1, group_size))
            scales = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8).half().float()
            weight.copy_(((groups / scales).round().clamp(-8, 7) * scales).flatten(-2))
    return model
