"""Random JSON schemas whose every instance is short, so that even a random model finishes one."""

_NAMES = ["a", "name", "é", "你好", 'say "hi"', "back\\slash", ""]


def random_schema(draws):
    definitions = {}
    return _schema(draws, 2, definitions) | {"$defs": definitions}


def _schema(draws, depth, definitions):
    def inner():
        return _schema(draws, depth - 1, definitions)

    low = draws.randrange(-50, 50)
    if depth == 0 or draws.random() < 0.2:
        return draws.choice(
            [
                {"type": ["boolean", "null"]},
                {"type": "integer", "minimum": low, "exclusiveMaximum": low + draws.randint(1, 99)},
                {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": draws.randint(2, 7)},
                {"type": "string", "minLength": low % 3, "maxLength": 6},
                {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
                {"enum": [*draws.sample(_NAMES, 3), low, 1.5, None]},
            ]
        )
    match draws.choice(["object", "object", "array", "anyOf", "$ref"]):
        case "object":
            names = draws.sample(_NAMES, 3)
            return {
                "type": "object",
                "properties": {name: inner() for name in names},
                "required": names[: draws.randint(0, 3)],
                "additionalProperties": False,
            }
        case "array":
            return {"type": "array", "items": inner(), "minItems": low % 3, "maxItems": 3}
        case "anyOf":
            return {"anyOf": [inner(), inner()]}
    shared = inner()
    definitions[name := f"shared{len(definitions)}"] = shared
    return {"$ref": f"#/$defs/{name}"}
