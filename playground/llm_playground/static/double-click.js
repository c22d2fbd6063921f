// Ignores the second click of a double click if the first put another button under the pointer.

let firstButton = null;

function filterClick(event) {
  const button = event.target.closest("button");
  if (event.detail < 2) {
    if (event.isTrusted) firstButton = button;
  } else if (button && button !== firstButton) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", filterClick, { capture: true });
