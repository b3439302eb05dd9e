"""A plain chat endpoint as one back end of a pool."""

from outrider.core.errors import OutriderError
from outrider.inference.backend import Backend, Weights
from outrider.inference.budget import TokenBudget
from outrider.inference.connection import UNAVAILABLE
from outrider.inference.endpoint import Endpoint


class Chat(Backend):
    def __init__(self, url: str, model: str, api_key: str | None, budget: TokenBudget) -> None:
        # The pool makes the further attempts, since it can make them elsewhere.
        self.endpoint = Endpoint(model, url, api_key=api_key, attempts=1)
        self.endpoint.budget, self.address = budget, self.endpoint.address

    async def ping(self) -> None:
        """Spend no tokens. Many endpoints list no models, so nearly any answer will do."""
        response = await self.endpoint.connection.request("models")
        if response.status in UNAVAILABLE:
            raise self.endpoint.connection.failure(response)

    def vet(self, weights: Weights) -> None:
        if not weights.is_original:
            raise OutriderError(
                f"{self.address} is a chat endpoint, which takes no weights and gives no tokens to version: "
                "serve the model with the embedded engine, vLLM or SGLang"
            )

    async def disconnect(self) -> None:
        await self.endpoint.disconnect()
