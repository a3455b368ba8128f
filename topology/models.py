"""What Restante has to know of Pydantic. It is no dependency: whoever declared a model has imported it."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, cast, get_args

from restante.topology.annotations import is_secret, unwrapped
from restante.topology.errors import InvalidMessage, TopologyError, brief

AliasPath = tuple[Any, ...]  # leads to a value in the input; a plain alias has one step
_OLDEST = (2, 12)
_SEES_INPUT = ("before", "wrap", "plain")
_INPUT_NOTES = ("BeforeValidator", "WrapValidator", "PlainValidator", "Json")


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def is_pydantic_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and "__pydantic_validator__" in vars(cls)


def is_root_model(cls: type) -> bool:
    return is_model(cls) and bool(getattr(cls, "__pydantic_root_model__", False))


def has_class_hook(cls: Any) -> bool:
    """Whether a Pydantic class has code that sees more than one field."""
    hooks = cls.__pydantic_decorators__
    has_own = getattr(cls, "__pydantic_post_init__", None) or getattr(cls, "__pydantic_custom_init__", False)
    is_validated = hooks.model_validators or hooks.root_validators
    sees_others = "'with-info'" in repr(cls.__pydantic_core_schema__)  # a field's validator, through `info.data`
    return bool(has_own or is_validated or sees_others or hasattr(cls, "__post_init__"))


def field_infos(cls: Any) -> dict[str, Any]:
    """Pydantic's description of each field. Raises NameError if an annotation cannot be resolved."""
    if tuple(map(int, (version := sys.modules["pydantic"].VERSION).split(".")[:2])) < _OLDEST:
        raise TopologyError(f"{cls.__name__} is a class of Pydantic {version}; install pydantic>=2.12.")
    if not cls.__pydantic_complete__:
        import pydantic.dataclasses

        rebuild = cls.model_rebuild if is_model(cls) else partial(pydantic.dataclasses.rebuild_dataclass, cls)
        rebuild(_types_namespace={})  # otherwise this function's variables would be taken for the user's
    return dict(cls.__pydantic_fields__)


def annotation_of(info: Any) -> Any:
    """Pydantic takes the notes off an annotation, and this puts them back."""
    return Annotated[(info.annotation, *info.metadata)] if info.metadata else info.annotation


def default_of(info: Any) -> Callable[[], Any] | None:
    """None if the field is required, or if its default is made from other fields."""
    if info.is_required() or info.default_factory_takes_validated_data:
        return None
    return info.default_factory or partial(copy.deepcopy, info.default)


def add_private_defaults(model: Any) -> None:
    """For the attributes that the class has gained since the instance was stored."""
    absent, own = sys.modules["pydantic_core"].PydanticUndefined, model.__pydantic_private__
    for name, declared in model.__private_attributes__.items():
        if name in own:
            continue
        if declared.default is not absent:
            own[name] = copy.deepcopy(declared.default)
        elif getattr(declared, "default_factory_takes_validated_data", False):
            own[name] = declared.default_factory({**vars(model), **own})
        elif declared.default_factory:
            own[name] = declared.default_factory()


class Refused(InvalidMessage):
    """A model's validation has refused its input. `path` leads to the value, and `detail` follows its name."""

    def __init__(self, owner: str, path: Sequence[str | int], detail: str) -> None:
        steps = (f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{brief(step)}]" for step in path)
        super().__init__(f"{owner}{''.join(steps)} {detail}")
        self.path = list(path)
        self.detail = detail


class Validation:
    """How one Pydantic class takes its input."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._is_model = is_model(cls)
        infos, decorators = field_infos(cls), cls.__pydantic_decorators__
        self._config = config = _config_of(cls)
        self.extra: str | None = config.get("extra")
        self.uses_enum_values = bool(config.get("use_enum_values"))
        self.computed = frozenset(
            name for own, each in decorators.computed_fields.items() for name in (own, each.info.alias or own)
        )
        self.paths = {name: self._paths(name, info.validation_alias or info.alias) for name, info in infos.items()}
        self.strict = frozenset(
            name
            for name, info in infos.items()
            if config.get("strict") or any(getattr(note, "strict", False) for note in info.metadata)
        )
        self.left_to_right = frozenset(
            name
            for name, info in infos.items()
            if any(getattr(note, "union_mode", None) == "left_to_right" for note in _notes(info))
        )
        # The class's own code gets these values before Pydantic does, so they need not look like their annotations.
        checks = [each.info for each in decorators.field_validators.values() if each.info.mode in _SEES_INPUT]
        checks += [each.info for each in decorators.validators.values() if each.info.mode in _SEES_INPUT]
        self.free_form = frozenset(
            name
            for name, info in infos.items()
            if any({name, "*"}.intersection(check.fields) for check in checks)
            or any(type(part).__name__ in _INPUT_NOTES for part in _parts(annotation_of(info), []))
        )
        # These may catch the error for an unknown field, and go on without the whole value.
        self.wrapped = frozenset(
            name
            for name, info in infos.items()
            if any(check.mode == "wrap" and {name, "*"}.intersection(check.fields) for check in checks)
            or any(type(part).__name__ == "WrapValidator" for part in _parts(annotation_of(info), []))
        )
        self.json_texts = frozenset(
            name for name, info in infos.items() if any(map(_is_json_note, _parts(annotation_of(info), [])))
        )
        wholes = [*decorators.model_validators.values(), *decorators.root_validators.values()]
        self.is_free_form = any(each.info.mode in _SEES_INPUT for each in wholes)

    def _paths(self, name: str, alias: Any) -> tuple[AliasPath, ...]:
        """Where Pydantic looks for a field, in its order."""
        if alias is None or self._config.get("validate_by_alias") is False:
            return ((name,),)
        paths = [tuple(getattr(each, "path", [each])) for each in getattr(alias, "choices", [alias])]
        if self._config.get("validate_by_name") or self._config.get("populate_by_name"):
            paths.append((name,))
        return tuple(dict.fromkeys(paths))

    def inherited_paths(self, name: str) -> tuple[AliasPath, ...]:
        """For a field of a plain dataclass or TypedDict inside the class, to which its alias generator applies too."""
        generator = self._config.get("alias_generator")
        if generator is not None and not callable(generator):
            generator = generator.validation_alias or generator.alias
        return self._paths(name, generator(name) if generator else None)

    def by_alias(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """The input that gives each of these attributes its value."""
        given: dict[Any, Any] = {}
        for name, value in values.items():
            put(given, self.paths[name][0], value)
        return given

    def validated(self, given: Any, ignores_unknown: bool = False, validator: Any = None) -> Any:
        """A new instance, for which the validators run. Raises Refused. `validator` stands in for the class's own."""
        extra = "forbid" if self._names_every_field and not ignores_unknown else None
        try:
            if not self._is_model and self._config.get("strict"):  # such a dataclass takes no dict
                return self._cls(**given)
            return (validator or self._cls.__pydantic_validator__).validate_python(given, extra=extra)
        except sys.modules["pydantic_core"].ValidationError as error:
            first = error.errors(include_url=False)[0]
        reason, value = " ".join(first["msg"].removeprefix("Value error, ").split()).rstrip("."), first["input"]
        if first["type"] == "missing":
            detail = "is missing; add it."
        elif not first["loc"]:
            detail = f"refuses these values: {reason}."
        elif self._hides_input or isinstance(value, dict | list):
            detail = f"is refused: {reason}."
        else:
            detail = f"is {brief(value)}: {reason}."
        raise Refused(self._cls.__name__, first["loc"], detail)

    def of_field(self, name: str) -> Callable[[Any], Any]:
        """Validates one field's value by its annotation and its own validators."""
        import pydantic

        decorators = self._cls.__pydantic_decorators__
        validators = [
            getattr(pydantic, f"{each.info.mode.title()}Validator")(each.func)
            for each in (*decorators.validators.values(), *decorators.field_validators.values())
            if {name, "*"}.intersection(each.info.fields)
        ]
        annotation: Any = annotation_of(field_infos(self._cls)[name])
        annotation = Annotated[(annotation, *validators)] if validators else annotation
        return pydantic.TypeAdapter(annotation, config=cast("Any", self._config)).validate_python

    @cached_property
    def _hides_input(self) -> bool:
        return bool(self._config.get("hide_input_in_errors")) or any(map(is_secret, _contents(self._cls)))

    @cached_property
    def _names_every_field(self) -> bool:
        """Whether no class in it asks for unknown fields. Pydantic would drop those, and Restante refuses them."""
        return not any(_config_of(part).get("extra") in ("allow", "ignore") for part in _contents(self._cls))


def put(given: dict[Any, Any], path: AliasPath, value: Any) -> None:
    for step in path[:-1]:
        given = given.setdefault(step, {})
    given[path[-1]] = value


def _notes(info: Any) -> Iterator[Any]:
    """Each part of a field's annotation, with what a nested `Field()` holds."""
    for part in _parts(annotation_of(info), []):
        yield from (part, *getattr(part, "metadata", ())) if type(part) is type(info) else (part,)


def _is_json_note(part: Any) -> bool:
    return type(part).__name__ == "Json"


def _parts(annotation: Any, seen: list[Any]) -> Iterator[Any]:
    """The annotation, and each type and note in it."""
    if annotation not in seen:
        seen.append(annotation)
        yield (plain := unwrapped(annotation))
        for argument in get_args(plain):
            yield from _parts(argument, seen)


def _contents(cls: type) -> list[Any]:
    """The class, and all that the annotations in it name, at any depth."""
    found: list[Any] = [cls]
    seen: list[Any] = [cls]
    for part in found:
        if isinstance(part, type):
            for info in getattr(part, "__pydantic_fields__", {}).values():
                found += _parts(info.annotation, seen)
    return found


def _config_of(kind: Any) -> Mapping[str, Any]:
    if not isinstance(kind, type):
        return {}
    return getattr(kind, "model_config" if is_model(kind) else "__pydantic_config__", {})
