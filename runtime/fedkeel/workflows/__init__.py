"""The workflows: what a run does, as answers to the round machine. `table.py` lists them."""
