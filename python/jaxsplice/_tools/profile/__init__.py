"""js.profile: where a fused function's time goes, by the user's own source lines.

api.py        compiles the function both ways, and puts the report together
timing.py     times the two, and compares their results
sampling.py   runs the fused function under the native sampler, and shares its time among places
addresses.py  reads from an image's debug data which place an instruction belongs to
xla_part.py   shares the time outside generated code among XLA's operations
report.py     is the Profile that the user gets
whole_run.py  is the profile of a whole process, for `run --profile`
table.py      writes it for a terminal
page.py       writes it for a browser
"""

from .api import profile
from .report import Profile

__all__ = ["Profile", "profile"]
