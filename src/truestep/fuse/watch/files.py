"""A file that a step opens to write to, which is not opened until the step is taken."""

from typing import IO, Any


class LaterFile:
    """Each call of a method is put off, like a `print`."""

    _file: IO[Any]

    def open(self, *args: Any, **kwargs: Any) -> None:
        self._file = open(*args, **kwargs)  # noqa: SIM115

    def write(self, text: Any) -> int:
        return self._file.write(text)

    def writelines(self, lines: Any) -> None:
        self._file.writelines(lines)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "LaterFile":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()
