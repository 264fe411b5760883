"""From a conversation with images to a prompt that has room for their embeddings."""

import math
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from ...backends import CheckpointError
from ...backends.machine.threads import check_interrupt
from ...backends.model.vision import read_vision
from ...backends.model.vision.spec import Layout, Text
from ...sampling import InvalidParameterError
from ..engine.job import IMAGE_SALT_BYTES
from ..text.chat import Conversation
from ..text.image_marks import MARK
from ..text.model_text import ModelText
from ..text.tokenizer import Prompt
from .request import Request

_HASHED_ROWS = 256  # at once, since copying them out of Pillow holds the GIL


class View(NamedTuple):
    start: int  # in the prompt
    grid: tuple[int, int]
    digest: bytes


class PlacedImage(NamedTuple):
    image: Image
    views: list[View]


class ImagePrompter:
    def __init__(self, folder: Path, text: ModelText) -> None:
        self.spec = read_vision(folder)
        self._text = text
        self._placeholder = self._spelled(self.spec.placeholder)

    def encode(self, request: Request, conversation: Conversation, max_length: int, limit: int) -> Prompt:
        """Tokenizing stops soon after `limit` tokens."""
        field, chat, token = request.input_field, self._text.chat, self.spec.token
        layouts = [self._layout(image, number, field) for number, image in enumerate(request.images, 1)]
        rendered = chat.render(conversation, max_length, self._placeholder)
        order = [int(index) for index in MARK.findall(rendered)]
        if sorted(order) != list(range(len(layouts))):
            raise InvalidParameterError(field, "the model's chat template drops or repeats a message with an image")
        prompt = chat.encode(MARK.sub(lambda mark: self._spelled(layouts[int(mark[1])].text), rendered), limit)
        if prompt.is_partial:
            return prompt
        places = [place for place, id_ in enumerate(prompt.tokens) if id_ == token]
        if len(places) != sum(len(layout.views) for layout in layouts):
            raise InvalidParameterError(field, f"{field} has {self._spelled((token,))} in its text, beside an image")

        stand_in = token if self.spec.stand_in is None else self.spec.stand_in
        tokens: list[int] = []
        images = []
        taken = 0
        next_place = iter(places)
        for index in order:
            starts = []
            for size, place in zip(layouts[index].views, next_place, strict=False):
                tokens += prompt.tokens[taken:place]
                taken = place + 1
                starts.append(len(tokens))
                tokens += [stand_in] * math.prod(self.spec.grid(size))
                if len(tokens) > limit:
                    return Prompt(tokens, is_partial=True)
            images.append((index, starts))
        return prompt._replace(tokens=[*tokens, *prompt.tokens[taken:]], images=images)

    def place(self, request: Request, prompt: Prompt) -> list[PlacedImage]:
        """The images of what `encode` gave, in its order, with their digests."""
        # So that a quick reply tells nothing of another tenant's pictures.
        salt = blake2b(repr(request.cache_salt).encode(), digest_size=IMAGE_SALT_BYTES).digest()
        placed = []
        for index, starts in prompt.images:
            image = request.images[index]
            digest = _digest(image)
            grids = map(self.spec.grid, self.spec.layout(image.size).views)
            views = [
                View(start, grid, digest + number.to_bytes(4, "little") + salt)
                for number, (start, grid) in enumerate(zip(starts, grids, strict=True))
            ]
            placed.append(PlacedImage(image, views))
        return placed

    def _layout(self, image: Image, number: int, field: str) -> Layout:
        try:
            if image.mode != "RGB" or not all(image.size):
                raise ValueError("it is empty, or not RGB")
            return self.spec.layout(image.size)
        except ValueError as error:
            size = f"{image.width} x {image.height}"
            raise InvalidParameterError(field, f"this model cannot take image {number}, of {size}: {error}") from None

    def _spelled(self, text: Text) -> str:
        pieces: Sequence[str | None] = [
            piece if isinstance(piece, str) else self._text.tokenizer.inner.id_to_token(piece) for piece in text
        ]
        if None in pieces:
            raise CheckpointError("the tokenizer lacks the model's tokens for images; use --language-model-only")
        return "".join(map(str, pieces))


def _digest(image: Image) -> bytes:
    digest = blake2b(repr(image.size).encode(), digest_size=32)
    for top in range(0, image.height, _HASHED_ROWS):
        check_interrupt()
        digest.update(image.crop((0, top, image.width, min(top + _HASHED_ROWS, image.height))).tobytes())
    return digest.digest()
