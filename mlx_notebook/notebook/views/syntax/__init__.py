"""Rules for markdown-it, where what models write differs from CommonMark."""
