"""The step times as a chart of bars."""

ROW, LEFT, PANEL, LONGEST = 19, 84, 400, 270


def drawn(results):
    parts, height = [], 40 + ROW * len(next(iter(results.values())))
    for place, (title, summaries) in enumerate(results.items()):
        x, y = LEFT + place % 2 * PANEL, 46 + place // 2 * height
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold">{title}</text>')
        unit = LONGEST / max(high for _, _, high in summaries.values())
        for row, (name, (median, low, high)) in enumerate(sorted(summaries.items(), key=lambda item: item[1])):
            top, colour = y + 8 + row * ROW, "#0072b2" if name == "Abreast" else "#b8bfcc"
            parts += [
                f'<text x="{x - 6}" y="{top + 12}" text-anchor="end">{name}</text>',
                f'<rect x="{x}" y="{top}" width="{unit * median:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{x + unit * low:.1f} {top + 7.5}H{x + unit * high:.1f}" stroke="#1d2433"/>',
                f'<text x="{x + unit * high + 5:.1f}" y="{top + 12}">{median:.2f}</text>',
            ]
    size = f'width="{2 * PANEL}" height="{30 + height * -(-len(results) // 2)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1d2433">\n'
        f'<rect {size} fill="white"/>\n<text x="10" y="18">Step time as a ratio to the plain loop: the median, and the '
        "lowest and highest round. Shorter is faster.</text>\n" + "\n".join(parts) + "\n</svg>\n"
    )
