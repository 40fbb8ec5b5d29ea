import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

export const url = process.env.SERVICE_URL;

export async function eventually(condition) {
  for (let tries = 0; !(await condition()); tries++) {
    assert.ok(tries < 2000, `never true: ${condition}`);
    await sleep(10);
  }
}

export async function superviseFor(owner) {
  const headers = { "x-user": "boss", "content-type": "application/json" };
  const { approvals } = await (await fetch(`${url}/supervised/v1/approvals`, { headers })).json();
  const { id, conversation_id } = approvals.find((call) => call.owner === owner);
  const body = JSON.stringify({ conversation_id, approvals: { [id]: true } });
  assert.equal((await fetch(`${url}/supervised/v1/chat`, { method: "POST", headers, body })).status, 200);
}
