"""The cache behind `memory=`, and the hashes that key it."""

from ._fingerprint import compute_fingerprint, hash_bytes
from ._in_memory import InMemoryCache
from ._store import Cache, warn_unusable_directory
