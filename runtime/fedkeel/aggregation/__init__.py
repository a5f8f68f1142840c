"""How uploads are combined: the Reducer interface, the table of rules, and the server optimizers."""
