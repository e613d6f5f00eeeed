"""Apply `--default-mm-loras`: give each modality's adapter to the first model that takes that modality."""

from pathlib import Path

from despina_backends.llm.kind import GENERATE
from despina_backends.llm.lora import adapter_paths
from despina_tools.supervisor.repository import Repository
from despina_wire.errors import SetupError

_JOBS = {"image": "vision", "video": "vision", "audio": "audio"}


def set_default_adapters(repository: Repository, by_modality: dict[str, str]) -> None:
    """Each value is the name of an adapter, or a folder, which is then registered under the modality's name."""
    models = repository.served_models()
    for modality, wanted in by_modality.items():
        takers = (model for model in models if _JOBS[modality] in model.jobs)
        stages = (
            (model, stage)
            for model in takers
            for stage in repository.stages_of(model.ensemble)
            if stage.spec is GENERATE
        )
        if (found := next(stages, None)) is None:
            raise SetupError(f"--default-mm-loras names {modality}, and no language model that is served takes it.")
        model, stage = found
        own = adapter_paths(stage.get("lora"))
        name = wanted if wanted in own else next((name for name, path in own.items() if path == wanted), "")
        if not name:
            if not Path(wanted).expanduser().is_dir():
                problem = f"'{wanted}', which is no folder and no adapter of '{model.id}'"
                raise SetupError(f"--default-mm-loras names {problem}. Its adapters: {', '.join(own) or 'none'}.")
            adapters = (name for entry in repository.entries.values() for name in adapter_paths(entry.get("lora")))
            if (name := modality) in {*adapters, *(each.id for each in models)}:
                raise SetupError(f"--default-mm-loras would call its adapter '{name}', and that name is taken.")
            stage.set("lora", f"{stage.get('lora')}\n{name}={wanted}".lstrip("\n"))
        defaults = adapter_paths(stage.get("default_mm_loras")) | {modality: name}
        stage.set("default_mm_loras", "\n".join(map("=".join, defaults.items())))
