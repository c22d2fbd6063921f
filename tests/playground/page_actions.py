"""User actions on the playground page."""

import asyncio
import os

from playwright.async_api import expect

PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_responses(page):
    return page.get_by_role("article")


async def submit_message(page, text):
    await page.locator("#message").fill(text)
    await page.locator("#message").press("Enter")


async def send_and_wait(page, text):
    """Send `text`, wait for every response to finish, and return the last one."""
    turns = page.locator(".user-message:visible")
    turn_count = await turns.count()
    await submit_message(page, text)
    await expect(turns).to_have_count(turn_count + 1)
    await expect(page.locator("#send")).to_be_visible()
    return get_responses(page).last


async def enter_api_key(page, key):
    await page.get_by_role("dialog").get_by_role("textbox").fill(key)
    await page.keyboard.press("Enter")


async def select_model(page, model):
    await page.locator(".picker:visible").first.click()
    await page.get_by_role("dialog").get_by_role("button", name=model).click()


async def run_command(*command, **environment):
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, env=os.environ | environment
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()
