// examples/web in a real browser. Screenshots go to the current folder.
import assert from "node:assert/strict";
import { test } from "node:test";
import { chromium } from "playwright-core";
import { url } from "./support.mjs";

const OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];

test("the example page", async (t) => {
  const args = [...OFFLINE, "--disable-gpu", "--no-first-run"];
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 800, height: 760 }, timezoneId: "Europe/Lisbon" });
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  const press = (name) => page.getByRole("button", { name, exact: true }).click();
  const sees = (text) => page.locator("main").getByText(text).first().waitFor();
  const settles = () => page.locator("main[aria-busy=false]").waitFor();
  const shown = () => page.locator("main").innerText();
  const picture = (name) => page.screenshot({ path: `${name}.png` });

  // A busy machine can miss text that is only shown for a second, so the page keeps all that it has shown.
  await page.addInitScript(() => {
    window.everShown = [];
    const keep = () => everShown.push(document.querySelector("main")?.textContent ?? "");
    new MutationObserver(keep).observe(document, { subtree: true, childList: true, characterData: true });
  });
  const hasShown = (text) => page.waitForFunction((text) => everShown.some((one) => one.includes(text)), text);

  await page.goto(url);
  await settles();
  await page.getByLabel("Message").fill("Where is my order? <b>Now</b>");
  await press("Send");
  await hasShown("I am afraid");
  await picture("1-before-the-failover");
  await sees("arrives on Friday.");
  assert.equal(await shown(), "Where is my order? <b>Now</b>\n\nOrder A1 left our warehouse today, and arrives on Friday.");

  await press("Refund my order.");
  await sees("Approve");
  await page.reload();
  await sees("Approve");
  await picture("2-approval");
  await press("Approve");
  await sees("Done: Refunded 25 euros for order A1.");

  await press("What is my time zone?");
  await sees("Done: Europe/Lisbon");

  await press("Tell me a long story.");
  await sees("on a hillside");
  await page.reload();
  await sees("on a hillside");
  await picture("3-after-the-reload");
  await sees("That is the whole story.");
  await settles();
  await picture("4-finished");
  const versions = await page.evaluate(() => everShown);
  assert.ok(versions.some((one) => one.includes("hillside") && !one.includes("whole story")), "it was not streamed");
  assert.equal((await shown()).split("Your tea began").length, 2);
  assert.equal(await page.locator("article").count(), 8);

  await press("Tell me a long story.");
  await page.locator("article").nth(9).getByText("Your tea").waitFor();
  await press("Stop");
  await settles();
  assert.equal((await shown()).split("whole story").length, 2);
  assert.deepEqual(errors, []);
});
