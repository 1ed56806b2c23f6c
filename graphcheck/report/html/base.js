// Controls are hidden until a script can serve them. A CI server may block scripts without turning them off.
for (const element of document.querySelectorAll("[data-scripted]")) element.hidden = false;
for (const element of document.querySelectorAll("[data-unscripted]")) element.hidden = true;

// After Back, a browser puts the values of controls back without an event.
addEventListener("pageshow", () => setTimeout(() => {
  for (const control of document.querySelectorAll("input, select")) {
    if (control.type === "checkbox" ? control.checked : control.value) control.dispatchEvent(new Event("input"));
  }
}));
