"""Tools for people to look at jaxsplice with: `describe`, `inspect` and `doctor`."""
