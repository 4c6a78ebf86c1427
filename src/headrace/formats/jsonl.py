"""A line of JSON Lines as a sample."""

import json
from typing import Any

from headrace.errors import brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.native.records import MAX_DEPTH, UnstorableSampleError, encode
from headrace.formats.text import refuse_many_values

_ONE_OBJECT_A_LINE = "JSON Lines has one object on each line. For a JSON array, `jq -c '.[]'` makes that."


def parse_json(line: str) -> dict[str, Any]:
    refuse_many_values(line, ",:[{")
    try:
        # Files that were joined end to end have a byte order mark at each seam.
        row = json.loads(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise BadFileError(f"it is not JSON: {error.msg} at column {error.pos + 1}. {_ONE_OBJECT_A_LINE}") from None
    except RecursionError:
        raise BadFileError(f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError:
        raise BadFileError("it holds an integer of thousands of digits. Put that in quotes.") from None
    if not isinstance(row, dict):
        raise BadFileError(f"it holds {brief(row)}, which is no object. {_ONE_OBJECT_A_LINE}")
    if line.count("{") + line.count("[") > MAX_DEPTH:  # Only here is the line's number still known.
        try:
            encode(row)
        except UnstorableSampleError as error:
            raise BadFileError(str(error)) from None
    return row
