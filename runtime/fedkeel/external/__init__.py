"""The parts of `fedkeel join`: an external site's keys, connection checks and Kubernetes objects."""
