// Auto-scrolls to new output, unless the user has scrolled up.

import { getElement } from "./dom.js";

const BOTTOM_THRESHOLD_PIXELS = 24;

const scroller = getElement("scroller");
let isAutoScrolling = false;
let lastScrollTop = 0;

export function setAutoScroll(isEnabled) {
  isAutoScrolling = isEnabled;
  scroller.scrollTop = isEnabled ? scroller.scrollHeight : 0;
  lastScrollTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < BOTTOM_THRESHOLD_PIXELS)
    isAutoScrolling ||= scrollTop > lastScrollTop;
  else if (scrollTop < lastScrollTop) isAutoScrolling = false;
  lastScrollTop = scrollTop;
};

const observer = new ResizeObserver(() => isAutoScrolling && setAutoScroll(true));
observer.observe(scroller);
observer.observe(getElement("view-container"));
