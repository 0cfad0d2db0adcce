"""`python -m jaxsplice run`, which runs an unchanged script under js.enable.

launch.py  starts the script
startup/   has the file by which each process of the script turns the switch on
"""
