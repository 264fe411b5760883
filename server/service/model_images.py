"""What a model does with a request's images, or how it refuses them."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ...backends import Backend, Capability, Limits
from ...backends.batch import ImageSpan
from ...sampling import InvalidParameterError
from ..settings import ModelSettings
from ..text.model_text import ModelText
from .images.notes import with_notes
from .pools import ThreadPools
from .request import Request

if TYPE_CHECKING:
    from .image_prompts import ImagePrompter, PlacedImage


class ModelImages:
    def __init__(
        self,
        settings: ModelSettings,
        folder: Path,
        text: ModelText,
        backend: Backend,
        backend_name: str,
        limits: Limits,
        pools: ThreadPools,
    ) -> None:
        self.prompter: ImagePrompter | None = None  # None if the model takes no images
        self.most = 0  # in a request
        self._pools = pools
        self._why_none = f"this model, on the {backend_name} backend, takes none: {limits.why_no_images}"
        if Capability.IMAGES in limits.capabilities:
            from . import image_encoding, image_prompts  # with Pillow, which no other model needs
            from .images.reader import ImageReader

            self.prompter = image_prompts.ImagePrompter(folder, text)
            self.most = settings.max_images
            self._encoder = image_encoding.ImageEncoder(self.prompter.spec, backend, pools)
            self._reader = ImageReader(settings.allowed_media_domains, pools, self._encoder.check_room)

    async def read(self, request: Request, scope: ExitStack) -> Request:
        """The request with its image parts read. Their memory counts until `scope` ends."""
        parts = request.image_parts
        if parts and not self.most and all(part.note for part in parts):
            return await self._pools.run(request.size, lambda: with_notes(request))
        if (count := len(parts or request.images)) > self.most:
            problem = f"has {count} images, over the limit of {self.most} (--limit-mm-per-prompt)"
            if not self.prompter:
                problem = f"has an image, and {self._why_none}"
            raise InvalidParameterError(request.input_field, f"{request.input_field} {problem}")
        return await self._reader.read(request, scope) if parts else request

    def hold(self, images: "list[PlacedImage]", scope: ExitStack) -> None:
        """Count images that wait to be encoded, or raise `OverloadedError`."""
        if images:
            scope.enter_context(self._encoder.waiting(images))

    async def encode(self, images: "list[PlacedImage]", turn: ExitStack) -> tuple[ImageSpan, ...]:
        """Few requests may hold embeddings and no slot. This one counts among them until `turn` is closed."""
        await self._encoder.take_turn(turn)
        return await self._encoder.spans(images)
