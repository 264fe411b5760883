"""What a checkpoint holds beside its decoder, and text never passes through."""

import re

# Towers for images and sound, their projectors, and heads that draft further tokens.
_SIDE_MODEL = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|image_\w+|embed_(vision|audio)|(multi_modal|mm)_projector|connector"
    r"|mtp(_\w+)?)(\.|$)"
)


def is_side_model(tensor: str) -> bool:
    return _SIDE_MODEL.search(tensor) is not None
