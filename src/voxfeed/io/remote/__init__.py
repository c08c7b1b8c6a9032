"""Object storage and HTTP servers: Zarr through tensorstore, and all else by ranges through s3fs and aiohttp."""
