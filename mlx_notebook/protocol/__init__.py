"""The vocabulary between a conversation and a back end: messages, requests, events and errors."""
