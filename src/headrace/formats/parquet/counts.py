"""How many values a Parquet footer records for a column.

pyarrow has them too, but if a footer is damaged, asking it for a column's details can abort the process. So this reads
the footer itself, which is in Thrift's compact encoding.
"""

from typing import Any

from headrace.formats.common.faults import checked_count

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# The numbers of fields, from the outermost struct inwards.
_ROW_GROUPS, _COLUMNS, _DETAILS, _PATH, _VALUES, _STATISTICS, _NULLS = 4, 1, 3, 3, 5, 12, 3


def value_counts(footer: bytes, name: str) -> list[int | None]:
    """For each row group, the values in a column of lists. None where the footer does not tell."""
    counts: list[int | None] = []
    for group in _Thrift(footer).value(_STRUCT)[_ROW_GROUPS]:
        [details] = (each[_DETAILS] for each in group[_COLUMNS] if each[_DETAILS][_PATH][0] == name.encode())
        # An empty or missing list counts as one value, which is null.
        nulls = details.get(_STATISTICS, {}).get(_NULLS)
        counts.append(None if nulls is None else checked_count(details[_VALUES] - nulls))
    return counts


class _Thrift:
    def __init__(self, data: bytes) -> None:
        self._data, self._place = data, 0

    def value(self, kind: int) -> Any:
        """A struct is a dict by the numbers of its fields."""
        if _I16 <= kind <= _I64:
            number = self._unsigned()
            return (number >> 1) ^ -(number & 1)
        if kind == _STRUCT:
            fields, number = {}, 0
            while head := self._byte():
                number = number + (head >> 4) if head >> 4 else self.value(_I16)
                fields[number] = head & 15 == _TRUE if head & 15 in (_TRUE, _FALSE) else self.value(head & 15)
            return fields
        if kind in (_LIST, _SET):
            head = self._byte()
            return [self.value(head & 15) for _ in range(self._unsigned() if head >> 4 == 15 else head >> 4)]
        if kind in (_BINARY, _DOUBLE):
            size = self._unsigned() if kind == _BINARY else 8
            self._place += size
            if self._place > len(self._data):
                raise ValueError("a value is beyond the footer's end")
            return self._data[self._place - size : self._place]
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        raise ValueError(f"Parquet does not use Thrift's type {kind}")

    def _byte(self) -> int:
        self._place += 1
        return self._data[self._place - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a number is too long")
