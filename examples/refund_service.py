"""A refund agent inside your own FastAPI app: one refund is approved, and one is cancelled and rolled back.

The model is a script, so no key is needed. With --real, it is QUIESCE_MODEL.
"""

import secrets
import sys

from fastapi import FastAPI
from fastapi.testclient import TestClient

from quiesce import Agent, Call, tool
from quiesce.server import create_app
from quiesce.testing import ScriptedModel, call

refunds = {}  # Stands in for a payment provider.


@tool(confirm=lambda amount: amount > 100)
def refund(order: str, amount: int, call: Call) -> str:
    """Refund an amount on an order."""
    refunds[call.key] = (order, amount)
    return "Refunded."


@refund.undo
def take_back(call: Call) -> None:
    refunds.pop(call.key, None)


script = [
    call(refund, order="A-17", amount=250),
    "A-17 is refunded.",
    call(refund, order="B-20", amount=40),
    call(refund, order="C-31", amount=900),
]
model = None if "--real" in sys.argv else ScriptedModel(script)
agent = Agent(model, tools=[refund], instructions="Make the refunds that are asked for, one call at a time.")
token = secrets.token_urlsafe()
service = create_app(agent, tokens={"ann": token})
app = FastAPI(lifespan=service.lifespan)
app.mount("/agent", service)


@app.get("/refunds")
def list_refunds() -> dict[str, int]:
    return dict(refunds.values())


def ask(client, message):
    """Send a message, and return the run's address and the request at which it pauses."""
    run = client.post("/agent/chat", json={"message": message}).raise_for_status().json()
    url = f"/agent/runs/{run['id']}"
    client.get(f"{url}/events?until=waiting")
    run = client.get(url).json()
    if not run["pending"]:
        sys.exit(f"The run asked for no approval: {run['reason'] or run['answer']}")
    request = run["pending"][0]
    print("Asks:", request["tool"], request["args"])
    return url, request


if __name__ == "__main__":
    with TestClient(app, base_url="http://localhost", headers={"Authorization": f"Bearer {token}"}) as client:
        url, request = ask(client, "Refund 250 on order A-17.")
        client.post(f"{url}/decisions", json={"decisions": [{"id": request["id"], "type": "approve"}]})
        client.get(f"{url}/events")  # The stream closes when the run ends.
        print("Approved:", client.get(url).json()["status"], client.get("/refunds").json())

        url, request = ask(client, "Refund 40 on order B-20, and after that 900 on order C-31.")
        print("Before the cancel:", client.get("/refunds").json())
        run = client.post(f"{url}/cancel").json()
        print("After the cancel:", run["status"], client.get("/refunds").json())
