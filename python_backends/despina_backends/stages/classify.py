"""The stage that classifies texts and scores pairs of them."""

from despina_backends.embedding.classifier import ClassifierEngine
from despina_backends.embedding.kind import EmbedOptions
from despina_backends.stages.adapter import EngineStage


class ClassifyStage(EngineStage[EmbedOptions]):
    options_type = EmbedOptions
    load_engine = ClassifierEngine
