// A notebook may hold many reports, and one set of listeners serves them all.
if (!window.qpassesListening) {
  window.qpassesListening = true;
  const on = (type, selector, act) =>
    document.addEventListener(type, (event) => {
      const element = event.target.closest?.(`.qpasses ${selector}`);
      if (element) act(element, element.closest("section"));
    });
  const names = new Intl.Collator(undefined, { numeric: true });
  const number = (cell) => Number(cell.dataset.value?.replace("inf", "Infinity"));

  on("click", "th", (header, section) => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = section.querySelector("tbody");
    const cells = [...body.rows].map((row) => row.cells[header.cellIndex]);
    // Blanks go last, whichever the direction.
    cells.sort(
      (a, b) =>
        !a.textContent - !b.textContent ||
        sign * (number(a) - number(b) || names.compare(a.textContent, b.textContent)),
    );
    body.replaceChildren(...cells.map((cell) => cell.parentNode));
  });

  on("input", "input", (input, section) => {
    const wanted = input.value.toLowerCase();
    for (const row of section.querySelector("tbody").rows)
      row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
  });

  on("pointerover", "[data-about]", (element, section) => {
    section.querySelector("output").textContent = element.dataset.about;
  });
}
