"""The Federation schema and its loader. The CRD is generated from the schema."""
