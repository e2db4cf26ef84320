"""Stands in for the package until it is first imported, so that a job can `import stallwatch` before torch."""

import _stallwatch_loader  # type: ignore[import-not-found]

_stallwatch_loader.import_package()
