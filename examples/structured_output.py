from pydantic import BaseModel

from spanwise import Agent


class Paper(BaseModel):
    title: str
    year: int


agent = Agent("openai:gpt-5.4-mini", instructions="Extract the paper's details.", output=Paper)
paper = agent.run_sync("Dapper, a Large-Scale Distributed Systems Tracing Infrastructure (2010)").output
print(paper.title, paper.year)
