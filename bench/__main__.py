import argparse

from bench import report
from bench.sections import Sections

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench", description="Measures Restante beside its peers.")
    parser.add_argument("sections", nargs="*", help=f"of: {', '.join(Sections.NAMES)}; by default all")
    parser.add_argument("--size", type=int, default=100_000, help="of the orders workload; the others follow from it")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--write", action="store_true", help="put the results into docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(Sections.NAMES):
        parser.error(f"there is no section {unknown.pop()!r}")
    sections = Sections(options.size, options.runs, options.write)
    for name in options.sections or Sections.NAMES:
        print(f"\n## {name}\n\n{(text := getattr(sections, name)())}", flush=True)
        if options.write:
            report.write(name, text)
