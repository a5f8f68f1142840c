"""What the operator, the gateway and the sites of a consortium say to each other.

docs/consortium-design.md explains who sends what.
"""
