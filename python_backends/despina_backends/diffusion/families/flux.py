"""FLUX.1."""

from torch import Tensor

from despina_backends.diffusion.families.base import Arguments, Family, true_guidance
from despina_backends.diffusion.tasks import Plan, Size
from despina_wire.image_requests import ImageRequest


class Flux(Family):
    pipelines = {"create": "FluxPipeline", "edit": "FluxImg2ImgPipeline", "inpaint": "FluxInpaintPipeline"}
    shared_inputs = ("txt_ids", "img_ids")

    @property
    def grid(self) -> int:
        return 2 * int(self.pipeline.vae_scale_factor)

    @property
    def default_size(self) -> Size:
        side = self.pipeline.default_sample_size * self.pipeline.vae_scale_factor
        return side, side

    def defaults(self) -> Arguments:
        """The form that takes no guidance is schnell."""
        return {} if self.pipeline.transformer.config.guidance_embeds else {"num_inference_steps": 4}

    def guidance(self, request: ImageRequest, arguments: Arguments) -> Arguments:
        return true_guidance(request, arguments, self.pipeline.transformer.config.guidance_embeds, blank="")

    def vae_input(self, latents: Tensor, plan: Plan) -> Tensor:
        pipeline, (width, height) = self.pipeline, plan.canvas
        planes: Tensor = pipeline._unpack_latents(latents, height, width, pipeline.vae_scale_factor)
        return planes / float(pipeline.vae.config.scaling_factor) + float(pipeline.vae.config.shift_factor)
