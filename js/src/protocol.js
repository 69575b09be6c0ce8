/**
 * What the kernel sends. See mlx_notebook/notebook/views/*_stream.py.
 *
 * @typedef {{id: string, kind: "reply" | "sweep", html: string, hint: string, gone?: string}} Setup
 * @typedef {{settled?: string, keep?: number, tail?: string, plain?: string}} HtmlDelta
 * @typedef {{thinking?: string, calls?: string, answer?: HtmlDelta}} TextDelta
 * @typedef {{phase: string, label: string, share?: number, notice?: string}} Status
 * @typedef {{note: string, footer: string}} Ending
 * @typedef {{rates?: string, table?: string, ended?: number, cards?: TextDelta[], notes?: string[]}} SweepDelta
 * @typedef {{number: number, keyframe?: boolean, status?: Status, ending?: Ending} & TextDelta & SweepDelta} Message
 */
export {};
