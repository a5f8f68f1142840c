"""The launcher behind `fedkeel run`."""
