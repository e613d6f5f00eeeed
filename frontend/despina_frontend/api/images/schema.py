"""The bodies of /images/generations and /images/edits, and the fields that a chat with an image model shares."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo, model_validator

from despina_frontend.api.fields import section, unsupported
from despina_frontend.api.images.rewriting import RewritingFields
from despina_frontend.api.images.service import ImageJob
from despina_frontend.api.sampling import CacheFields, StageSampling, merge_alias
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Items, JsonObject, Schema, Upload, parse
from despina_frontend.http.forms import from_json
from despina_frontend.media import Source
from despina_wire.errors import RequestError
from despina_wire.images import MAX_IMAGES, MAX_SIDE, ExtraParams, FileFormat, ImageLora, ImageRequest
from despina_wire.packing import Attachment, Blob
from despina_wire.requests import Message

MAX_PROMPT_CHARACTERS = 32_000
_MAX_LORAS = 8

_Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_NumImages = Annotated[int, Field(ge=1, le=10)]
_NumSteps = Annotated[int, Field(ge=1, le=200)]
_Guidance = Annotated[float, Field(ge=0, le=20)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Scale = Annotated[float, Field(ge=-100, le=100)]
_SequenceLength = Annotated[int, Field(ge=8, le=1024)]
_Resolution = Literal[640, 1024]
_JsonText = BeforeValidator(lambda given, info: from_json(given, info.field_name))


class _LoraFields(Schema):
    # Other spellings of an adapter. They may stand in an entry of `lora`, or beside it.
    lora_name: str = ""
    adapter: str = ""
    path: str = ""
    """A path must be the one that the adapter was registered with. It is never opened."""
    lora_path: str = ""
    local_path: str = ""
    adapter_path: str = ""
    int_id: int | None = None
    """With no name or path, the adapter's place among the model's, from 1."""
    lora_int_id: int | None = None
    lora_scale: _Scale | None = None


class ImageLoraChoice(_LoraFields):
    """An adapter that the operator registered."""

    model_config = ConfigDict(extra="forbid")

    name: str = ""
    scale: _Scale | None = None

    def to_wire(self, beside: _LoraFields) -> ImageLora:
        def given(*names: str) -> list[Any]:
            values = (getattr(fields, name, None) for fields in (self, beside) for name in names)
            return [value for value in values if value not in (None, "")]

        scale, *others = given("scale", "lora_scale") or [1.0]
        if any(other != scale for other in others):
            raise RequestError("'lora_scale' and 'lora.scale' differ.", "lora_scale")
        return ImageLora(
            names=given("name", "lora_name", "adapter"),
            paths=given("path", "lora_path", "local_path", "adapter_path"),
            number=next(iter(given("int_id", "lora_int_id")), None),
            scale=scale,
        )


def _read_loras(given: object) -> list[ImageLoraChoice]:
    given = from_json(given or [], "lora")
    entries: list[Any] = given if isinstance(given, list) else [given]
    if len(entries) > _MAX_LORAS:
        raise FieldError(f"must hold at most {_MAX_LORAS} adapters")
    return [parse(ImageLoraChoice, {"name": each} if isinstance(each, str) else each, "lora") for each in entries]


_Loras = Annotated[
    list[ImageLoraChoice], PlainValidator(_read_loras, str | ImageLoraChoice | list[str | ImageLoraChoice])
]


class PipelineArguments(Schema):
    """Arguments of diffusers' pipelines, under their own names. A pipeline that lacks one refuses it."""

    model_config = ConfigDict(extra="forbid")

    prompt_2: _Text | None = None
    negative_prompt_2: _Text | None = None
    eta: _Fraction | None = None
    guidance_rescale: _Fraction | None = None
    clip_skip: Annotated[int, Field(ge=1, le=10)] | None = None
    max_sequence_length: _SequenceLength | None = None
    original_inference_steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    resolution: _Resolution | None = None
    cfg_normalize: bool | None = None
    use_en_prompt: bool | None = None


_ALIASES = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "cfg_scale": "true_cfg_scale",
    "num_outputs_per_prompt": "n",
}
_BESIDE_EXTRA_PARAMS = ("resolution", "max_sequence_length")


class ImageSettings(CacheFields, _LoraFields):
    # What the denoiser's entry of `sampling_params_list` may set too. The bounds are those of the wire's request.
    table = "image_settings"

    negative_prompt: _Text = ""
    truncate_prompt: bool = False
    """Cuts a prompt that is longer than the text encoder reads."""
    n: _NumImages = 1
    size: str = "auto"
    """`auto`, or WIDTHxHEIGHT."""
    width: _Side | None = None
    height: _Side | None = None
    seed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] | None = None
    """Image i uses seed + i."""

    num_inference_steps: _NumSteps | None = None
    quality: Literal["auto", "standard", "low", "medium", "high", "hd"] = "auto"
    """Scales the model's own number of steps."""
    guidance_scale: _Guidance | None = None
    true_cfg_scale: _Guidance | None = None
    flow_shift: Annotated[float, Field(ge=0.01, le=100)] | None = None
    extra_params: Annotated[PipelineArguments, _JsonText] = Field(default_factory=PipelineArguments)
    lora: _Loras = Field(default_factory=list)

    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """How much of an image an edit may change."""
    layers: Annotated[int, Field(ge=2, le=10)] | None = None
    num_frames: Annotated[int, Field(ge=1, le=481)] | None = None
    """Like `fps` and `guidance_scale_2`, it is for video, which only a chat makes."""
    fps: Annotated[float, Field(ge=1, le=120)] | None = None
    guidance_scale_2: _Guidance | None = None

    vae_use_slicing: bool = False
    vae_use_tiling: bool = False
    output_format: Literal[FileFormat, "jpg"] | None = None
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque", "transparent"] = "auto"
    moderation: Literal["auto", "low"] = "auto"
    partial_images: Annotated[int, Field(ge=0, le=3)] = 0
    priority: int = 0

    # Other servers' names.
    steps: _NumSteps | None = None
    guidance: _Guidance | None = None
    cfg_scale: _Guidance | None = None
    num_outputs_per_prompt: _NumImages | None = None
    resolution: _Resolution | None = None
    max_sequence_length: _SequenceLength | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_fields(cls, given: JsonObject) -> JsonObject:
        return {name: value for name, value in given.items() if value != "" or name == "prompt"}

    @model_validator(mode="after")
    def _merge_image_aliases(self) -> Self:
        for alias, name in _ALIASES.items():
            if (value := getattr(self, alias)) is not None:
                merge_alias(self, alias, name, value, 1 if name == "n" else None)
        if self.size != "auto":
            sides = re.fullmatch(r"\s*(\d{1,9})\s*[xX*\u00d7]\s*(\d{1,9})\s*", self.size)
            if not sides or not all(1 <= int(side) <= MAX_SIDE for side in sides.groups()):
                raise FieldError(f"must be auto, or WIDTHxHEIGHT with sides from 1 to {MAX_SIDE}", "size")
            merge_alias(self, "size", "width", int(sides[1]))
            merge_alias(self, "size", "height", int(sides[2]))
        return self

    def image_request(self, headers: Mapping[str, str], prompt: str) -> ImageRequest:
        beside = {name: value for name in _BESIDE_EXTRA_PARAMS if (value := getattr(self, name))}
        return ImageRequest(
            **{name: getattr(self, name) for name in _SAME_ON_THE_WIRE},
            prompt=prompt,
            extra_params=ExtraParams(**self.extra_params.model_dump() | beside),
            lora=self._wire_loras(),
            output_format="jpeg" if self.output_format == "jpg" else self.output_format,
            cache_salt=self.cache_partition(headers),
        )

    def client_names(self) -> dict[str, str]:
        """For each of the wire's fields that the client set under another name, that name."""
        names = {name: alias for alias, name in _ALIASES.items() if alias in self.model_fields_set}
        names |= {f"extra_params.{name}": name for name in _BESIDE_EXTRA_PARAMS if name in self.model_fields_set}
        if self.size != "auto":
            names |= {"width": "size", "height": "size"}
        if not self.lora and (beside := self._beside_lora()):
            names["lora"] = beside[0]
        return names

    def _beside_lora(self) -> list[str]:
        return [name for name in _LoraFields.model_fields if name in self.model_fields_set]

    def _wire_loras(self) -> list[ImageLora]:
        """The fields beside `lora` belong to its one entry, or make one."""
        if (beside := self._beside_lora()) and self.lora[1:]:
            raise RequestError(f"With several adapters, '{min(beside)}' belongs inside 'lora'.", min(beside))
        loras = [entry.to_wire(self) for entry in self.lora or [ImageLoraChoice()]]
        return loras if self.lora or loras != [ImageLora()] else []


_SAME_ON_THE_WIRE = ImageSettings.model_fields.keys() & set(ImageRequest.__struct_fields__) - {
    *("extra_params", "lora", "output_format", "cache_salt")
}


class ImageFields(RewritingFields, ImageSettings):
    # What every request to an image model takes, apart from its prompt, its files and the form of its reply.
    table = "image_fields"

    sampling_params_list: Annotated[Items[JsonObject | None], _JsonText] = Field(default_factory=list)
    """The denoiser's settings, after the language model's if there is one. Each is laid over the other fields."""

    def job(
        self,
        headers: Mapping[str, str],
        prompt: str,
        *,
        images: Sequence[Attachment] = (),
        masks: "MaskFields | None" = None,
        history: Sequence[Message] = (),
    ) -> ImageJob:
        text_stage, image_stage = self._stages()
        settings = self.model_copy(update={name: getattr(image_stage, name) for name in image_stage.model_fields_set})
        settings.key_files(images, headers)
        request = replace(settings.image_request(headers, prompt), images=list(images))
        if masks:
            request.mask, request.mask_image = masks.mask, masks.mask_image
        request.check()
        return ImageJob(request, self.rewriting(text_stage, history), settings.client_names())

    def _stages(self) -> tuple[StageSampling | None, ImageSettings]:
        """An entry's schema depends on its place, and on whether a language model comes first."""
        count = 2 if self.rewriting_param() else 1
        if len(self.sampling_params_list) > count:
            stages = f"{count} generating stage{'s' * (count > 1)}"
            raise RequestError(
                f"'sampling_params_list' is too long: this request has {stages}.", "sampling_params_list"
            )
        *text, image = (entry or {} for entry in [*self.sampling_params_list, None, None][:count])
        for name in image.keys() - section(ImageSettings.table).keys():
            if image[name] is not None:
                param = f"sampling_params_list[{count - 1}].{name[:64]}"
                raise RequestError(f"'{param}' is no setting of the stage that makes images.", param)
        return parse(StageSampling, text[0], "sampling_params_list[0]") if text else None, parse(ImageSettings, image)


class ImageGenerationRequest(ImageFields):
    table = "image_generations"

    model: str = ""
    prompt: _Text
    response_format: Literal["b64_json", "url", "file", "path"] = "b64_json"
    """`file` is the bytes as an attachment. `path` writes under the server's --output-root."""
    output_path: str = ""
    output_dir: str = ""
    stream: bool = False
    stream_format: Annotated[Literal["events", "chunks"] | None, EmptyIsAbsent] = None
    """OpenAI's events, or for an edit vLLM-Omni's chunks."""
    return_stage_metrics: bool = False

    def to_job(self, headers: Mapping[str, str]) -> ImageJob:
        return self.job(headers, self.prompt)


class ImageReference(Schema):
    """One of these holds a URL, a data URI or base64."""

    image_url: "str | ImageReference" = ""
    url: str = ""
    b64_json: str = ""


def _read_image(given: object, param: str) -> Attachment:
    while isinstance(given, dict):
        if given.get("file_id"):
            raise unsupported(f"{param}.file_id", "files from /v1/files as images; send a URL or a data URI")
        given = given.get("image_url") or given.get("url") or given.get("b64_json")
    if not isinstance(given, str | Blob):
        raise RequestError(f"'{param}' must give its file as an upload, a URL, a data URI or base64.", param)
    return Attachment(kind="image", file=Source(given) if isinstance(given, str) else given, param=param)


def _read_images(given: object, info: ValidationInfo) -> list[Attachment]:
    """Errors give an index only where there are several."""
    name, listed = str(info.field_name), given if isinstance(given, list) else [given] if given else []
    return [_read_image(each, f"{name}[{index}]" if len(listed) > 1 else name) for index, each in enumerate(listed)]


def _read_mask(given: object, info: ValidationInfo) -> Attachment | None:
    if len(masks := _read_images(given, info)) > 1:
        raise FieldError("must be one image")
    return masks[0] if masks else None


_JsonImage = str | ImageReference
_Images = Annotated[list[Attachment], PlainValidator(_read_images, _JsonImage | list[_JsonImage])]
_Mask = Annotated[Attachment | None, PlainValidator(_read_mask, _JsonImage)]


class MaskFields(Schema):
    mask: _Mask = None
    """The edit repaints where this is fully transparent."""
    mask_image: _Mask = None
    """The edit repaints where this is white."""


class ImageEditRequest(ImageGenerationRequest, MaskFields):
    table = "image_edits"

    prompt: _Text = ""
    image: _Images = Field(default_factory=list)
    """The images to edit. Those of `images` and `url` follow them."""
    images: _Images = Field(default_factory=list)
    url: _Images = Field(default_factory=list)

    def to_job(self, headers: Mapping[str, str]) -> ImageJob:
        if not 1 <= len(images := self.image + self.images + self.url) <= MAX_IMAGES:
            raise RequestError(f"An edit needs 1 to {MAX_IMAGES} images in 'image'.", "image")
        return self.job(headers, self.prompt, images=images, masks=self)


class ImageEditForm(ImageEditRequest):
    """In a form, an object or a list is JSON text, or fields such as `lora[name]`."""

    image: Annotated[list[Attachment], PlainValidator(_read_images, list[Upload])] = Field(default_factory=list)
    mask: Annotated[Attachment | None, PlainValidator(_read_mask, Upload)] = None
    mask_image: Annotated[Attachment | None, PlainValidator(_read_mask, Upload)] = None
