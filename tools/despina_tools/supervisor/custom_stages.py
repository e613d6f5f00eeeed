"""Keep an operator's own stage on every path of its model, or refuse to start.

A request can leave the ensemble that the operator edited in two ways. A chat with an image goes to the vision model,
which has an ensemble of its own. And the supervisor joins ensembles, to transcribe before a chat or to speak or draw
after it. A stage that redacts or moderates would leak if either passed it by.
"""

import ast
import copy

from despina_tools.supervisor.ensembles import chain, is_chain
from despina_tools.supervisor.folders import Entry
from despina_tools.supervisor.repository import Repository
from despina_wire import tensors
from despina_wire.errors import SetupError
from despina_wire.logs import log

SKIP = "skip_stages"
"""A parameter of an ensemble: the stages that it must not inherit, separated by spaces."""
HANDLES_EVENTS = "handles_events"
"""A parameter of a stage: `true` if it does its work on a chat's answer too, which reaches it only as events."""


def inherit_stages(repository: Repository, model: Entry) -> None:
    """Give a model the custom stages of the kinds that it extends: those of their templates and default models."""
    for kind in model.kind.bases:
        bases = [each for each in repository.models() if each.kind is kind]
        # Each job has its own default: the first text model may do only completions.
        defaults = [next((base for base in bases if job in base.get("jobs").split()), None) for job in kind.jobs]
        for base in bases:
            if base in defaults or base.name == kind.name:
                _inherit_code(repository, model, base)
                _inherit_steps(repository, model, base)


def check_joins(repository: Repository) -> None:
    """Refuse a custom stage that a joined ensemble could not wire, or would not give the work to."""
    models = repository.models()
    chats = [model for model in models if "chat" in model.get("jobs").split()]
    partners = [model for model in models if model.kind.joins_chat]
    if not (chats and partners):
        return
    has_leader = any(partner.kind.joins_chat == "before" for partner in partners)
    for model in [*chats, *partners]:
        stages = repository.stages_of(model.name)
        others = " and ".join(f"'{each.name}'" for each in (partners if model in chats else chats))
        reason = f"A request may pass '{model.name}' together with {others}"
        remedy = f"or stop serving {others}"
        if not all(stage.spec for stage in stages):
            _require_chain(model, reason, remedy)
            is_led = has_leader if model in chats else model.kind.joins_chat == "after"
            _require_tensors(model, stages, is_led, reason, remedy)
        if model.kind.joins_chat == "after":
            _require_forward(stages, reason, remedy)


def warn_of_unused(repository: Repository, models: list[Entry]) -> None:
    used = {stage.role for model in models for stage in repository.stages_of(model.name)}
    for entry in repository.entries.values():
        if entry.is_python and not entry.spec and entry.role not in (*used, tensors.CONTROL_MODEL):
            log.warning("The stage '%s' is in the ensemble of no served model, so no request passes it.", entry.name)


def _inherit_code(repository: Repository, model: Entry, base: Entry) -> None:
    """A built-in stage whose model.py was edited is a custom stage too."""
    edited = {stage.role: stage for stage in repository.stages_of(base.name) if _is_edited(stage)}
    for stage in repository.stages_of(model.name):
        if stage.role in edited and stage.role not in model.get(SKIP).split() and not _is_edited(stage):
            stage.source = edited[stage.role].source
            log.info("'%s' runs the edited code of '%s'.", stage.name, edited[stage.role].name)


def _inherit_steps(repository: Repository, model: Entry, base: Entry) -> None:
    """Each stage goes directly before the built-in stage that it precedes in `base`, or else last."""
    theirs = [repository.entries[name] for name in base.steps]
    stages = [repository.entries[name] for name in model.steps]
    present = {*(stage.role for stage in stages), *model.get(SKIP).split()}
    missing = {stage.name: stage for stage in theirs if not stage.spec and stage.role not in present}
    if not missing:
        return
    roles = " ".join(dict.fromkeys(stage.role for stage in missing.values()))
    reason = f"Requests for '{base.name}' may go to '{model.name}', which lacks its stage '{roles}'"
    remedy = f"or add the stage to '{model.name}' yourself, or set that ensemble's parameter '{SKIP}' to '{roles}'"
    for ensemble, own in ((base, theirs), (model, stages)):
        _require_chain(ensemble, reason, remedy)
        for spec in ensemble.kind.stages:
            if all(stage.spec is not spec for stage in own):
                raise SetupError(f"{reason}; give '{ensemble.name}' a '{spec.name}' stage to place it by, {remedy}.")

    if model.kind.voice_stages and not theirs[-1].spec and theirs[-1].name in missing:
        cause = (
            f"'{model.name}' speaks its thinker's own tokens, whatever the stage '{theirs[-1].role}' makes of the text"
        )
        raise SetupError(f"{cause}; to serve it without that stage, set its parameter '{SKIP}' to '{theirs[-1].role}'.")

    copies = {name: _copy_for(repository, stage, model, base) for name, stage in missing.items()}
    for index, stage in enumerate(theirs):
        if stage.name in copies:
            following = next((each.role for each in theirs[index:] if each.spec), None)
            place = next((at for at, each in enumerate(stages) if each.role == following), len(stages))
            stages.insert(place, copies[stage.name])
    _require_tensors(model, stages, False, reason, remedy)
    chained = chain(model.name, [stage.config for stage in stages])
    model.config.ensemble_scheduling.CopyFrom(chained.ensemble_scheduling)
    log.info("'%s' gets the custom stages of '%s': %s.", model.name, base.name, " -> ".join(model.steps))


def _copy_for(repository: Repository, stage: Entry, model: Entry, base: Entry) -> Entry:
    """A copy has a process of its own, so each model still loads, fails and unloads alone."""
    own = copy.deepcopy(stage)
    own.config.name += repository.free_suffix([stage.name], model.name)
    if own.get("checkpoint") and own.get("checkpoint") == repository.checkpoint_of(base.name):
        own.set("checkpoint", repository.checkpoint_of(model.name))
    repository.entries[own.name] = own
    return own


def _require_chain(model: Entry, reason: str, remedy: str) -> None:
    if not is_chain(model.config):
        wiring = "feed each step only the events, carry and carry_media of the one before it"
        raise SetupError(f"{reason}; in '{model.name}', {wiring}, {remedy}.")


def _require_tensors(model: Entry, stages: list[Entry], is_led: bool, reason: str, remedy: str) -> None:
    """Each custom stage must be able to pass on what reaches it. `is_led` says that another model's stage is first."""
    has_media = any(each.name == tensors.MEDIA for each in model.config.input)
    for index, stage in enumerate(stages):
        needed = [tensors.UPSTREAM, tensors.EVENTS] if index or is_led else []
        if model.kind.joins_chat == "before" or any(later.spec for later in stages[index:]):
            needed += [tensors.REQUEST, tensors.CARRY, *([tensors.MEDIA, tensors.CARRY_MEDIA] if has_media else [])]
        declared = {each.name for each in (*stage.config.input, *stage.config.output)}
        if not stage.spec and (lacking := [name for name in needed if name not in declared]):
            folder = stage.source.name if stage.source else stage.name
            tensor_names = " and ".join(f"'{name}'" for name in lacking)
            raise SetupError(f"{reason}; declare {tensor_names} in {folder}/config.pbtxt, as in prompt's, {remedy}.")


def _require_forward(stages: list[Entry], reason: str, remedy: str) -> None:
    """After a chat, work comes as events, up to and including the first built-in stage. `handle` is not called."""
    for stage in stages:
        bypassed = f"{reason}, and the stage '{stage.name}' would then get events and no request"
        if stage.spec:
            nodes = [node for tree in _parsed_code(stage) for node in ast.walk(tree)]
            methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
            if "handle" in methods and "forward" not in methods:
                raise SetupError(f"{bypassed}; override its forward() too, {remedy}.")
            return
        if stage.get(HANDLES_EVENTS) != "true":
            change = f"override its forward() and set its parameter '{HANDLES_EVENTS}' to true"
            raise SetupError(f"{bypassed}; {change}, {remedy}.")


def _is_edited(stage: Entry) -> bool:
    """Whether a built-in stage runs other code than Despina's. Comments, spacing and encoding do not count."""
    if stage.spec is None:
        return False
    return any(ast.dump(tree) != ast.dump(ast.parse(stage.spec.model_py)) for tree in _parsed_code(stage))


def _parsed_code(stage: Entry) -> list[ast.Module]:
    """The model.py of each of its versions."""
    paths = stage.source.glob("*/model.py") if stage.source else ()
    try:
        return [ast.parse(path.read_bytes()) for path in paths]
    except (SyntaxError, ValueError, OSError) as error:
        raise SetupError(f"Cannot read the model.py in {stage.source}: {error}.") from None
