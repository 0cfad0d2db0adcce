"""js.enable fuses whatever JAX compiles, where that is expected to pay.

api.py       turns the switch on and off
lowering.py  is given each program that JAX lowers, and fuses it or leaves it
payoff.py    decides whether the gain should repay the build
"""

from .api import enable

__all__ = ["enable"]
