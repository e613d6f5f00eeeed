"""The first text stage: validates a request, and makes its token ids."""

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.prompt_engine import PromptEngine
from despina_backends.omni.kind import hears
from despina_backends.stages.adapter import EngineStage


class PromptStage(EngineStage[PromptOptions]):
    options_type = PromptOptions
    is_last = False

    @staticmethod
    def load_engine(options: PromptOptions) -> PromptEngine:
        checkpoint = find_checkpoint(options.checkpoint, with_weights=False)
        if hears(checkpoint):
            from despina_backends.omni.prompt_engine import OmniPromptEngine

            return OmniPromptEngine(checkpoint, options)
        if "vision_config" in checkpoint.read("config.json"):
            from despina_backends.vision.families import why_text_only  # These import Pillow and FFmpeg.
            from despina_backends.vision.input_processor import VisionInputProcessor

            cause = why_text_only(checkpoint)
            return PromptEngine(InputProcessor(options, cause) if cause else VisionInputProcessor(checkpoint, options))
        if not checkpoint.is_encoder_decoder():
            return PromptEngine(InputProcessor(options))
        from despina_backends.seq2seq.input_processor import Seq2SeqInputProcessor  # It imports torch.

        return PromptEngine(Seq2SeqInputProcessor(checkpoint, options))
