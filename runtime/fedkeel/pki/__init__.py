"""Issues certificates. Storing and presenting them is the callers' job."""
