"""The gateway serves a consortium's one address. It passes runs' connections on, and answers at the desk."""
