"""The gRPC handlers. They check the caller, move the bytes, and leave every decision to the driver."""
