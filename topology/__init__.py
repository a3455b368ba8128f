"""What users declare, as plain data: classes, sources, receivers, routes and policies."""
