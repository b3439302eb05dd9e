"""Rollouts over HTTP: the service, its client and its recording proxy."""

from outrider.service.client import AsyncClient, Client, ServiceError
from outrider.service.rows import Row, to_rows

__all__ = ["AsyncClient", "Client", "Row", "ServiceError", "to_rows"]
