"""Object storage and HTTP servers, through s3fs and aiohttp."""
