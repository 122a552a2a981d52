"""The ways to count, a file each. `base.py` has what the script asks of every one."""
